"""Checkpoints for reinforcement learning: exact resume, incremental saves, followers and opponent pools."""
