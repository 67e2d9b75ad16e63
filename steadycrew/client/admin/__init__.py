"""The methods of `Client` with which an operator looks after a deployment."""
