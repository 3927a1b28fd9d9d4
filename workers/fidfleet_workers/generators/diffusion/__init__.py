"""Diffusers pipelines, their fine-tuned components and LoRAs as generators. Samples are in 0..1.

`planning` and everything it imports use only file names and JSON files, and need neither torch nor
diffusers. They produce a `LoadPlan`, which `loader` turns into a sampler on the worker.

A *component* is a named member of a pipeline, such as `unet`. A *part* is the saved files that a
component can be loaded from. The *base* is the pipeline given as `--asset base`, which supplies the
components that the checkpoint lacks.
"""
