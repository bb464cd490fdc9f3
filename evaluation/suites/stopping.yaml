# What each way of stopping costs, and how compression changes where answers end.
model: HuggingFaceTB/SmolLM2-360M-Instruct
dataset: ruler-offline
tasks: [niah_single_2, niah_multivalue, vt, qa_1]
context_lengths: [512]
samples_per_task: 10
presses: [snapkv, kvzip]
ratios: [0.75]
max_new_tokens: 40
stopping: true
stop_at: ["\n", "."]
# Each sample is asked again with an answer prefix that completes the answer, so that EOS can come first.
answered: 1.0
