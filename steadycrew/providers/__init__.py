"""What differs between model providers. A new quirk goes into the module for its part of a request.

options          the parameters of a request: limits on output, and structured replies
messages         the conversations that a provider accepts, and what must go back to it unchanged
streams          the chunks of a reply: its text, its tool calls and its token counts
finish_reasons   how a reply says that it is complete, truncated or refused
errors           which failures are worth another try, and after how long
"""
