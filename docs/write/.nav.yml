append_unmatched: true
nav:
  - index.md
  - callbacks.md
  - metrics.md
  - gradients.md
  - extending.md
