"""Has moved to `plait.config.recipe`."""

from plait.config.recipe import ModelSection, OptimizerSection, Recipe, TokenizerSection, TrainSection

OBJECTIVES = ("sft", "dpo", "reward", "ppo", "grpo")
__all__ = ["OBJECTIVES", "ModelSection", "OptimizerSection", "Recipe", "TokenizerSection", "TrainSection"]
