append_unmatched: true
nav:
  - index.md
  - run.md
  - watching.md
  - plain-loop.md
  - lightning.md
  - configuration.md
  - transformers.md
  - accelerate.md
  - tnt.md
  - concepts.md
  - vitals.md
  - trackers.md
