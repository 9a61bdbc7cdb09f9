site_name: skysieve
site_dir: build/manual
strict: true
use_directory_urls: false # so that the pages open as files
exclude_docs: "*.py"

theme:
  name: material
  font: false # its fonts would come from the network
  features: [navigation.sections, navigation.footer]
extra:
  generator: false
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/scripts/reference.py]

# No search: from files, it would need a script from the network.
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_attribute_values: false
            filters: ["!^_", "!^of$"]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

nav:
  - Home: index.md
  - Learn:
      - A first analysis: first-analysis.md
      - The notebook (a file): tutorial.ipynb
      - Your own maps: own-maps.md
      - The verdict: verdict.md
      - Systematics: systematics.md
      - Validation: validation.md
      - Python: python.md
      - From a posterior to a paper: paper.md
  - Real skies:
      - Planck's CMB: planck.md
      - DES Y3's lensing: des-y3.md
  - CAMELS and DES:
      - CAMELS: camels.md
      - DES and the sphere: sphere.md
      - Survey mocks: survey.md
      - Catalogues: catalogues.md
  - Going further:
      - Extending skysieve: extending.md
      - Cores, clusters and GPUs: clusters.md
  - How it works:
      - Method: method.md
      - The two papers: papers.md
      - Benchmarks: benchmarks.md
  - Reference:
      - Terms and units: conventions.md
      - Configuration: configuration.md
      - Every key: keys.md
      - Commands: commands.md
      - Outputs: outputs.md
      - API: api.md
