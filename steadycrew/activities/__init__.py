"""All that a turn does outside its workflow. `registry` lists every activity."""
