append_unmatched: true
nav:
  - index.md
  - sharding.md
  - deepspeed.md
  - megatron.md
  - interruptions.md
  - compile.md
  - graphs.md
  - megatron-graphs.md
  - performance.md
  - gpu.md
