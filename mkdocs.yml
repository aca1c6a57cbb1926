# Zensical reads this, after build_support/stage_docs.py has gathered the pages.
site_name: torchq
site_description: One PyTorch quantizer that trains, runs at the speed of memory, and exports
docs_dir: build/pages
site_dir: build/site
# The pages then link to one another when they are opened from the disk, with no server.
use_directory_urls: false

theme:
  variant: classic
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      primary: blue grey
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            show_overloads: false
            docstring_section_style: list
            filters: ["!^_", "!^extra_repr$", "!^reset_parameters$"]

nav:
  - Home: index.md
  - install.md
  - CHANGELOG.md
  - Guides:
      - guides/language-model.md
      - guides/batching.md
      - guides/speech.md
      - guides/images-and-text.md
      - guides/cnn-or-embedder.md
      - guides/sentence-transformers.md
      - guides/diffusers.md
      - guides/fine-tuning.md
      - guides/from-torch-ao.md
      - guides/choosing-a-recipe.md
      - glossary.md
  - Models:
      - models.md
      - calibration.md
      - fusing.md
      - generating.md
      - serving.md
      - training.md
      - distributed.md
      - checkpoints.md
  - Other tools:
      - transformers.md
      - command-line.md
      - gguf.md
      - formats.md
      - onnx.md
      - other-systems.md
  - Tensors and layers:
      - ops.md
      - types.md
      - qtensor.md
      - layers.md
  - API reference:
      - reference/models.md
      - reference/tensors.md
      - reference/nn.md
      - reference/transformers.md
      - reference/diffusers.md
      - reference/other-systems.md
      - reference/distributed.md
  - Project:
      - performance.md
      - architecture.md
