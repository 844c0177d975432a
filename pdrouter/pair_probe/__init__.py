"""Whether a pair of workers hands KV over rightly. `doctor` and the gateway both ask."""
