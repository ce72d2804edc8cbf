load_from:
  - python_module:
      module_name: vsfg_pipeline.definitions
      location_name: vsfg
