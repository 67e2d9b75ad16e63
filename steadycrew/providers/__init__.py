"""What differs between model providers. A new quirk goes into the module for its part of a request.

catalog          one row for each provider: its extra, its key, its client's options and its price list
clients          making a provider's client, with no credentials but those that it should have
client_quirks    the steps that some packages need while their client is made
options          the parameters of a request: limits on output, and structured replies
messages         the conversations that a provider accepts, and what must go back to it unchanged
media            images and files in a conversation
openai_extras    the reasoning and signatures that other servers add to OpenAI's format
batched_reading  reading a stream in OpenAI's format a batch at a time, which costs far less
openai_deltas    joining the pieces of text in such a batch
streams          the chunks of a reply: its text and its tool calls
think_tags       reasoning that a model writes at the start of its text
finish_reasons   how a reply says that it is complete, truncated or refused
usage            a reply's token counts, and whether they show that the prompt was cut
prices           what those tokens cost
errors           which failures are worth another try
refusals         which of the others the request's content may have caused
error_details    where each SDK's exception keeps the status, the reason and the time to wait
"""
