# The configuration of Zensical, which reads MkDocs' format.
site_name: Lowlight
theme:
  features: [content.code.copy]
exclude_docs: scripts/
validation:
  anchors: warn
nav:
  - index.md
  - Walk-throughs: [napari.md, microscopy.md, astronomy.md, large-stacks.md]
  - Methods: [denoising.md, deconvolution.md, dictionaries.md, quality.md]
  - Optics: [psf.md, psf-estimation.md]
  - Detector: [noise.md, calibration.md, defects.md]
  - Reference: [api.md, cli.md, files.md, gpu.md, figures.md, architecture.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
