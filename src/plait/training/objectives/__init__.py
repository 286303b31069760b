"""What a run optimises. An objective is one file here, which uses the public engine and knows nothing of layouts.

The file registers its class with `register_objective`, and declares its recipe section and its `Traits`. Every command
imports these files to read a recipe, so they import torch only inside functions, and say `plait.Loss` for the same
reason: a typing mistake should be refused at once.
"""
