"""Review queues and the decisions that observers make on them. The review page is a client of this package."""
