append_unmatched: true
nav:
  - index.md
  - weighted-loss.md
  - transformers.md
  - clipping.md
  - optimizers.md
