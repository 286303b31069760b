"""Why plait does without a key, where several frameworks have one like it."""

LOSS_SCALE = "plait scales the loss of fp16 dynamically, by itself"
TUNING = "tunes speed or memory, and doesn't change the training"
LOGGING = "plait shows its progress, and writes every step to metrics.jsonl"
LAUNCH = "belongs to the launch; plait starts its own ranks, or joins torchrun's"
SAVING = "plait loads shard by shard, and writes its own checkpoints and a whole model"
NO_SUCH_FEATURE = "plait has no such feature"
