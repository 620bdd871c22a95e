"""The local runner, and the scheduling that both runners share."""
