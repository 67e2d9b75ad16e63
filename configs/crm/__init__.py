"""What the CRM tasks share: the database, a sample of one, and checks on a report's names and numbers."""
