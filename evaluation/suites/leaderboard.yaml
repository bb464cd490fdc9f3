# The setting of kvpress's leaderboard, with the presses that need no trained file. It needs a GPU.
model: Qwen/Qwen3-8B
dataset: ruler
context_lengths: [4096]
presses:
  - random
  - knorm
  - keydiff
  - streaming_llm
  - snapkv
  - pyramidkv
  - tova
  - observed_attention
  - lagkv
  - cur
  - chunkkv
  - compactor
  - adakv_snapkv
  - adakv_compactor
  - expected_attention
  - kvzip
  - kvzip_plus
ratios: [0.25, 0.5, 0.75, 0.875]
kvpress_output: true
