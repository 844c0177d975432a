version: 2
name: my-gpu               # Default: the file's name
basis: assumed             # Or datasheet, fitted or measured
source: Where the figures come from
step_ms: 1                 # For every step
prefill_token_ms: 0.005    # For each prompt token in the step
decode_token_ms: 0.01      # For each sequence that samples in the step
context_token_ms: 0.00001  # For each token whose KV the step reads
attention_pair_ms: 0       # For each pair of a query and a key
accelerator: h200          # Each is a name, a file, or that file's keys in place
model: llama-3.1-70b
gpus: 2
compute_scale: 0.9         # On the speed of arithmetic
bandwidth_scale: 0.8       # On the speed of memory
stated:                    # In place of what those imply
  {kv_tokens: 500000, kv_bytes_per_token: 163840, context_tokens: 32768, watts: 1500}
