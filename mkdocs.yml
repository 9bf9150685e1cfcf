site_name: rlstash
site_description: The state of reinforcement-learning runs
site_dir: build/site
use_directory_urls: false  # so that the pages also open as plain files
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: /site/
not_in_nav: /repository/
hooks: [docs/site/repository_links.py]
extra_css: [site.css]

theme:
  name: material
  font: false  # the site loads nothing from the network
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra:
  generator: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - sane_lists
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # the source is only read, so no framework need be installed
            extensions: [docs/site/docstrings.py]
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            heading_level: 3
            line_length: 95
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - tour.md
      - glossary.md
  - Train and resume:
      - loop.md
      - sb3.md
      - hf.md
      - steps.md
      - check-resume.md
      - exactness.md
      - state.md
      - logs.md
  - Use the checkpoints:
      - runs.md
      - weights.md
      - foreign.md
      - moving.md
  - Many processes:
      - following.md
      - publishing.md
      - pool.md
      - ranks.md
      - clusters.md
  - Look up:
      - api.md
      - cli.md
      - errors.md
      - stacks.md
      - guarantees.md
      - speed.md
      - repository/CHANGELOG.md
  - Inside:
      - restore.md
      - testing.md
      - format.md
      - format-tree.md
      - format-pool.md
      - repository/CONTRIBUTING.md
