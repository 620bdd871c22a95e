"""The events that stages exchange, and their MessagePack codec."""
