# The SimCLR recipe: all of ResNet-50 is trained, as in its code. Use a GPU.
# For the frozen network that its text describes, set training.tune to blocks and training.blocks to 0.
# The epochs, time, batch size, learning rates and the augmentation probabilities are vsfg's.
based_on: clothing
crops:
  size: 384
encoder:
  name: resnet50.a1_in1k
  image_size: 256
  pooling: gem
  background: black
training:
  tune: backbone
  minutes: 15
  warmup_steps: 500
  gradient_norm: 1.0
  head:
    kind: linear
    hidden: 512
    dimensions: 128
  augment:
    light: 0
    gamma: 0
    noise: 0
    motion_blur: 0
    low_resolution: 0
    colour_jitter: 0.8
    hue: 0.2
    erasing: 0.5
    jpeg_quality: 75
  stage1:
    temperature: 0.1
    epochs: 100
    batch_size: 32
    learning_rate: 0.001
    backbone_learning_rate: 0.0001
index:
  kind: auto
  lists: 1000
  code_bytes: 32
