append_unmatched: true
nav:
  - index.md
  - guards.md
  - divergence.md
  - hangs.md
  - failures.md
  - compare.md
  - pytest.md
