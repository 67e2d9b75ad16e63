description: Searches a folder of documents, drafts a report, reviews it, and asks before saving it.
model:
  name: openai:gpt-5-mini
  params: {max_tokens: 8000}

entry: researcher
agents:
  - name: researcher
    description: Finds what the documents say on a topic
    system_prompt: >-
      You research the user's topic. Call search_documents with two or more different queries. Then
      transfer to the writer with the topic and the useful passages, word for word, each with its
      [source]. If nothing is found, say so and stop.
    tools: [search_documents]
  - name: writer
    description: Turns findings into a report
    system_prompt: >-
      You write short reports from the findings that you are given, and add no facts of your own. Call
      compose_report with a title and one finding a line, each ending in its [source]. Then transfer
      to the critic with the whole report.
    tools: [tools:compose_report]
    return_direct: true
  - name: critic
    description: Reviews a report, and saves it if it is sound
    system_prompt: >-
      You review the report that you are given with review_text. If it passes, save it as report.md
      with write_file. If it fails, or saving is refused, say why and don't try again.
    tools: [tools:review_text, write_file]
    return_direct: true

topology:
  edges:
    - {from_agent: researcher, to_agent: writer}
    - {from_agent: writer, to_agent: critic}

builtin_tools: {root: reports, documents: documents, max_passages: 3}

policy:
  budget: {daily_limit_usd: 2.00}
  tools:
    "*": {cost_usd: 0.01}
    search_documents: {cost_usd: 0.05, read_only: true}
    compose_report: {cost_usd: 0.10}
    review_text: {cost_usd: 0.05}
    write_file: {cost_usd: 0, approval: always}
