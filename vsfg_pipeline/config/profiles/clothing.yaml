# "Find me this garment" in a shop's catalogue, on one ordinary computer. It needs no labels, and uses any there are.
folders:
  train: train
  gallery: gallery
  query: query
detector:
  weights: none # A photo shows one garment.
visits:
  gap_seconds: 0 # Photos taken a moment apart are of different garments.
static:
  min_frames: 1000000000 # Disables static object detection, which would reject mannequins.
labels:
  names_are_taxa: false # "Shirt, male" and "Girls" are categories.
encoder:
  name: vit_base_patch14_dinov2.lvd142m
  image_size: 224
  pooling: joined
  background: trim
training:
  tune: head
  parts: []
  head:
    shrinkage: 0.3
    species_weight: 0.5
  augment:
    harsh_share: 1
    smallest_crop: 0.6
    light: 0.2
    gamma: 0.2
    sun_flare: 0
    fog: 0
    rain: 0
    grey: 0
    occlusion: 0
    motion_blur: 0.4
    low_resolution: 0.5
    colour_jitter: 0.3
    hue: 0.02
    erasing: 0.2
    shadow: 0.3
    blur: 0.5
    jpeg: 0.5
  stage1:
    loss: simclr
  stage2:
    pair_by: individual
promotion:
  rare_tolerance: 0.05 # Training on categories slightly reduces instance retrieval.
search:
  candidates: 3
  rerank_margin: 0.02
  rerank_depth: 20
  context:
    visit_weight: 0
    history_limit: 1
  description:
    template: a product photo of {}.
words:
  pages: [search, review, overview]
  attributes: [individual]
  exports: [csv]
  queues: [recent, earlier, lookalikes, unknowns, conflicts, doubts, spelling, pairs]
  times: false
  close_ups: false
  question: Find me this garment
  recent: newest listings
  subject: garment
  subjects: garments
  species: category
  species_plural: categories
  station: shop
  stations: shops
  visit: listing
  visits: listings
  observer: editor
  individual: item
  description: red summer dress with white dots
