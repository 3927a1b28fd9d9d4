"""Diffusers pipelines, their fine-tuned parts and LoRAs as generators. Samples are in 0..1.

`planning` and all that it imports work from file names and JSON files, without torch or
diffusers. `loader` turns the resulting plan into a sampler on the worker.
"""
