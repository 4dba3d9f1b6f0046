name: napari-lowlight
display_name: Lowlight
categories: [Image Processing, IO]
contributions:
  commands:
    - id: napari-lowlight.denoise
      title: Denoise
      python_name: lowlight.plugin.widgets.denoise:DenoiseWidget
    - id: napari-lowlight.deconvolve
      title: Deconvolve
      python_name: lowlight.plugin.widgets.deconvolve:DeconvolveWidget
    - id: napari-lowlight.estimate
      title: Estimate noise
      python_name: lowlight.plugin.widgets.estimate:EstimateNoiseWidget
    - id: napari-lowlight.simulate
      title: Simulate noise
      python_name: lowlight.plugin.widgets.simulate:SimulateWidget
    - id: napari-lowlight.batch
      title: Batch
      python_name: lowlight.plugin.widgets.batch:BatchWidget
    - id: napari-lowlight.read
      title: Open with Lowlight
      python_name: lowlight.plugin.reader_writer:get_reader
    - id: napari-lowlight.write
      title: Save with Lowlight
      python_name: lowlight.plugin.reader_writer:write_layers
    - id: napari-lowlight.sample_cells
      title: Open dim cells
      python_name: lowlight.plugin.sample_data:load_cells
    - id: napari-lowlight.sample_volume
      title: Open a blurred volume and its PSF
      python_name: lowlight.plugin.sample_data:load_volume
    - id: napari-lowlight.sample_stars
      title: Open a star field and its PSF
      python_name: lowlight.plugin.sample_data:load_stars
    - id: napari-lowlight.sample_movie
      title: Open a lazy movie of 100 GB
      python_name: lowlight.plugin.sample_data:load_movie
  # As tabs, each widget has the full height of the window.
  widgets:
    - { command: napari-lowlight.denoise, display_name: Denoise, tabify: true }
    - { command: napari-lowlight.deconvolve, display_name: Deconvolve, tabify: true }
    - { command: napari-lowlight.estimate, display_name: Estimate noise, tabify: true }
    - { command: napari-lowlight.simulate, display_name: Simulate noise, tabify: true }
    - { command: napari-lowlight.batch, display_name: Batch, tabify: true }
  menus:
    napari/layers/filter:
      - command: napari-lowlight.denoise
      - command: napari-lowlight.deconvolve
      - command: napari-lowlight.simulate
    napari/layers/measure:
      - command: napari-lowlight.estimate
  readers:
    - command: napari-lowlight.read
      accepts_directories: true
      filename_patterns:
        ["*.tif", "*.tiff", "*.btf", "*.tf8", "*.lsm", "*.stk", "*.nd", "*.companion.ome",
         "*.zarr", "*.zarr.zip", "*.ozx",
         "*.fits", "*.fit", "*.fts", "*.fz", "*.fits.gz", "*.fit.gz", "*.fts.gz",
         "*.fits.bz2", "*.fit.bz2", "*.fts.bz2",
         "*.czi", "*.nd2", "*.lif", "*.oib", "*.oif", "*.dv", "*.r3d", "*.ics", "*.ims", "*.h5", "*.hdf5", "*.hdf",
         "*.mrc", "*.mrcs", "*.map", "*.rec", "*.st", "*.mrc.gz", "*.map.gz", "*.mrc.bz2"]
  writers:
    - command: napari-lowlight.write
      display_name: OME-TIFF, ImageJ TIFF, OME-Zarr or FITS
      layer_types: ["image+"]
      filename_extensions: [".ome.tif", ".ome.tiff", ".tif", ".tiff", ".ome.zarr", ".zarr", ".fits"]
  sample_data:
    - { key: cells, command: napari-lowlight.sample_cells, display_name: Dim cells }
    - { key: volume, command: napari-lowlight.sample_volume, display_name: Blurred volume and its PSF }
    - { key: stars, command: napari-lowlight.sample_stars, display_name: Star field and its PSF }
    - { key: movie, command: napari-lowlight.sample_movie, display_name: "Movie of 100 GB, made as you view it" }
