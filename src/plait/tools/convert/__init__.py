"""Turning the configs of DeepSpeed, Accelerate and ColossalAI into recipes. docs/migrating.md is the guide."""
