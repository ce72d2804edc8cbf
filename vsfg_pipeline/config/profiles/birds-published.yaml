# The VisionSearch-FG recipe: all of ViT-B/16 is tuned, and its class token is the embedding. Use a GPU.
# The recipe gives no number of epochs or time, so those two are vsfg's.
encoder:
  name: vit_base_patch16_224.augreg2_in21k_ft_in1k
  image_size: 224
training:
  tune: backbone
  minutes: 720
  warmup_steps: 3000
  gradient_norm: 1.0
  weight_average: 0.998
  mixed_precision: true
  part_loss: 0.3
  head:
    kind: none
  augment:
    views: 2
    harsh_share: 0.5
    background_crop: 0.5
    smallest_crop: 0.5
    light: 0.4
    gamma: 0.4
    sun_flare: 0.15
    fog: 0.2
    noise: 0.3
    motion_blur: 0.2
    grey: 0
    low_resolution: 0
  stage1:
    batch_size: 256
    backbone_learning_rate: 2.0e-5
  stage2:
    loss: circle
    circle_margin: 0.25
    circle_scale: 80
    species_per_batch: 32
    crops_per_species: 4
    confused_share: 0.5
    attribute_pairing: true
    backbone_learning_rate: 2.0e-5
