from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt


def send(state):
    return {"messages": [("ai", "Sent" if interrupt("Send it?") else "Kept")]}


graph = StateGraph(MessagesState).add_node(send).add_edge(START, "send").compile()
