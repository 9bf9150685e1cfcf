"""Hugging Face: exact resume for transformers' `Trainer`, and so for TRL's trainers."""

from rlstash.hf.training import train

__all__ = ["train"]
