"""Calls whose weights are sharded, under FSDP2 or tensor parallelism."""
