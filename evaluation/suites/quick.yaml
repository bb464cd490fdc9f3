# A first look, in a few minutes on a laptop's CPU. It needs no dataset. The intervals are wide.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: ruler-offline
tasks: [niah_single_2, niah_multikey_1, qa_1]
context_lengths: [512]
samples_per_task: 4
presses: [streaming_llm, snapkv, expected_attention, kvzip]
ratios: [0.5, 0.75]
max_new_tokens: 16
fidelity: true
