load_from:
  - python_module:
      module_name: quant_pipeline.definitions
      location_name: quant-pipeline
