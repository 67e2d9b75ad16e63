"""The two ways to send a file: inside the message, or stored beside it."""
