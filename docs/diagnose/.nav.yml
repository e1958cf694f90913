append_unmatched: true
nav:
  - index.md
  - symptoms.md
  - report.md
  - verdicts.md
  - logs.md
  - health.md
  - statistics.md
  - routers.md
  - skip-spikes.md
  - gradient-noise.md
