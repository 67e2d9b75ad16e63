"""What users' code imports: agents, the tool context, slots, plug-ins and the built-in tools."""
