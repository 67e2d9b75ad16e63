"""Everybody outside the product: users, those who answer its approvals and questions, and a bank."""
