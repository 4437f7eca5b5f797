site_name: transformer-lens-vllm
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members: false
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_if_no_docstring: true
            show_bases: false
            show_labels: false
            show_source: false
            show_attribute_values: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            line_length: 100
            docstring_section_style: list
nav:
  - index.md
  - tutorial.md
  - transformerlens.md
  - Guides: [hooks.md, generation.md, drafts.md, spans.md, images.md, attention.md, gradients.md, weights.md, patching.md, sharing.md, saes.md, readouts.md, scoring.md, harvests.md]
  - Serving: [serving.md, connect.md, server-gradients.md, openai.md, evaluations.md]
  - Models: [engines.md, families.md, new-models.md, quantised.md, checkpoints.md, overlays.md]
  - Reference: [reference/bridge.md, reference/edits.md, reference/spans.md, reference/readouts.md, reference/patching.md, reference/harvest.md]
  - More: [troubleshooting.md, glossary.md, upgrading.md, benchmarks.md, architecture.md]
