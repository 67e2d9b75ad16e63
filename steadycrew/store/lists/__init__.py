"""The indexes of a crew's turns, sessions, inbox and audit log. `store.index` has what they share."""
