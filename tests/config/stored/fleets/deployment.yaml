version: 1
kubernetes:
  selector: app=llm
pools:
  - {name: h200, role: prefill, engine: sglang}
  - {name: mi350x, role: decode, engine: sglang}
