# vLLM's parsers, by a regular expression on the model's name in lower case. The first match holds.
# A family has a tool parser only if its own chat template shows the model its tools, and a
# reasoning parser only if it reasons: either one would misread another model's answers.
# pdrouter/planner and the chart's `files` folder hold the same file.
- {name: '-base\b|embedding|reranker|guard'}
- {name: 'gpt-oss', tools: openai, reasoning: openai_gptoss}
- {name: 'deepseek-r1', reasoning: deepseek_r1}
- {name: 'deepseek-v3\.(1|2-exp)', reasoning: deepseek_v3}
- {name: 'deepseek-v3\.2', tools: deepseek_v32, reasoning: deepseek_v3}
- {name: 'deepseek-v4\.1', tools: deepseek_v41, reasoning: deepseek_v41}
- {name: 'deepseek-v4', tools: deepseek_v4, reasoning: deepseek_v4}
- {name: 'gemma-4-.*-it', tools: gemma4, reasoning: gemma4}
- {name: 'glm-4\.[56]', tools: glm45, reasoning: glm45}
- {name: 'glm-(4\.7|5)', tools: glm47, reasoning: glm47}
- {name: 'hermes-(2-pro|3)', tools: hermes}
- {name: 'kimi-k2-instruct', tools: kimi_k2}
- {name: 'kimi-k2', tools: kimi_k2, reasoning: kimi_k2}
- {name: 'kimi-k3', tools: kimi_k3, reasoning: kimi_k3}
- {name: 'llama-3\.[123]-.*instruct', tools: llama3_json}
- {name: 'llama-4-.*instruct', tools: llama4_pythonic}
- {name: 'minimax-m2', tools: minimax_m2, reasoning: minimax_m2}
- {name: 'minimax-m3', tools: minimax_m3, reasoning: minimax_m3}
- {name: 'mistral-(small|medium|large|nemo|7b-instruct-v0\.3)|(mini|dev|magi)stral', tools: mistral}
- {name: 'qwen2\.5-.*instruct', tools: hermes}
- {name: 'qwen3-coder', tools: qwen3_coder}
- {name: 'qwen3-.*instruct', tools: hermes}
- {name: 'qwen3-', tools: hermes, reasoning: qwen3}
- {name: 'qwen3\.[5-9]', tools: qwen3_coder, reasoning: qwen3}
- {name: 'qwq-32b', tools: hermes, reasoning: deepseek_r1}
