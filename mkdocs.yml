site_name: functional_grads
site_description: Per-sample, per-pixel and per-patch gradients of any PyTorch module

nav:
  - Start: index.md
  - Per-sample gradients: samples.md
  - Pixel Jacobians: pixels.md
  - Patches and receptive fields: patches.md
  - Reductions: reductions.md
  - Private training: private.md
  - Training loops: training.md
  - Operators: operators.md
  - Uncertainty: uncertainty.md
  - The diagonal and the sparse form: structure.md
  - Composition: composition.md
  - Models: models.md
  - Tested architectures: conformance.md
  - Memory and scale: scale.md
  - Stored results: stores.md
  - Compiling: compile.md
  - Pictures: pictures.md
  - Coming from other libraries: migrating.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - API reference: reference.md

theme:
  name: readthedocs

exclude_docs: "*.py"

markdown_extensions:
  - tables
  - fenced_code

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
