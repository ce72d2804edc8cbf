# Directory names that assign a role. Adding a directory that contains them registers one batch for each.
folders:
  # Name of the training directory, labelled by its subdirectories. It is also searched if there is no gallery.
  train: null
  # Name of the directory that is searched and not trained on.
  gallery: null
  # Name of the directory that only `vsfg evaluate` uses, labelled by its subdirectories.
  query: null

# The object detector. A change reruns detection and keeps all labels.
detector:
  # An ultralytics name, megadetector, a .pt file, a DETR model on the hub, or none for photos that are crops.
  weights: yolo11n.pt
  # The detector's classes that count as subjects. Empty: a COCO model's animals, or all but person and vehicle.
  classes: []
  # Detector input size in pixels; null uses the model's default. Raise it for birds under a tenth of the frame.
  long_side: null
  # Check a COCO model's low-confidence boxes for birds with a small ImageNet classifier from the hub.
  ask_classifier: true

# Which boxes become crops, and which crops are used for training. A change does not rerun detection.
subjects:
  # Minimum score of a kept box. Every detector's scores are calibrated to MegaDetector's scale.
  min_score: 0.2
  # Minimum score at which a person detection causes the frame to be withheld.
  min_person_score: 0.2
  # Minimum score of a training crop. Lower scores indicate an occluded, dark or blurred subject.
  min_training_score: 0.3
  # Minimum length of the longer side of a training crop's box, in pixels.
  min_training_side: 48
  # Maximum fraction of a training crop's box that another subject may cover.
  max_hidden: 0.6
  # A subject at the frame's edge is excluded from training as cut off unless it extends this far into the frame.
  min_edge_depth: 0.25

# How boxes are cropped and stored.
crops:
  # Margin added on each side of the box, as a fraction of the box's size.
  margin: 0.1
  # Maximum length of a stored crop's longer side, in pixels.
  size: 336

# How frames are sampled from clips.
video:
  # Interval between sampled frames.
  every_seconds: 1.0

# A file that exceeds a limit is reported and skipped when it is first read. The rest of its batch is processed.
limits:
  # Maximum size of a photo or frame. Decoding needs up to 10 MB of memory per megapixel.
  megapixels: 120.0
  # Maximum duration of a clip.
  clip_minutes: 90.0
  # Timeout for a decoder that produces no output. The file is retried on the next run.
  decode_seconds: 60.0

# How frames are grouped into visits, and how camera effort is inferred.
visits:
  # Consecutive frames of a station belong to one visit if they are at most this many seconds apart.
  gap_seconds: 300.0
  # The time zone of stations whose deployment specifies none, such as Europe/Brussels.
  time_zone: null
  # For deployments with inferred dates, a gap of more than this many days between photos counts as an outage.
  silence_days: 45.0

# Thresholds for treating two crops as duplicates.
duplicates:
  # Crops are duplicates if their most different patch differs by at most this fraction of their contrast.
  max_difference: 0.35
  # Pairs that differ by more than max_difference and at most this are listed for review instead of being merged.
  borderline_difference: 0.6

# Thresholds for treating a repeated box as a static object, such as a stump or a rock.
static:
  # Minimum number of frames in which a camera shows the same pixels in the same box.
  min_frames: 15
  # Minimum time that those frames span. It should exceed the time for which a bird sleeps.
  min_hours: 18.0
  # Minimum texture correlation between those crops. A bird that shifts on its nest falls below it.
  min_likeness: 0.7

# How labels are interpreted.
labels:
  # Determines the season of a date when the deployment has no latitude.
  hemisphere: north
  # XMP keywords under these roots are species. Other keywords must be in the checklist or in another label.
  keyword_roots:
  - Species
  - Taxon
  - Taxa
  - Taxonomy
  # Parse sex, age, index order, lists and words such as hiker in label names. Set false for product names.
  names_are_taxa: true
  # Names that are reported but never trained on, in addition to higher taxa, unknown, person and vehicle.
  not_species: []

# How groups are divided between training and validation. A change reassigns every group.
splits:
  # The unit that is kept within one split. Use station to measure accuracy at a new site.
  by: visit
  # Fraction of each species' labelled crops that is used for validation.
  validation_share: 0.2
  # A species with fewer groups is used for training only. Two are enough when splitting by station.
  min_groups: 3

# The model that computes a feature vector for each crop.
encoder:
  # Any timm model. Its pretrained weights are used until a model trained from it is promoted.
  name: vit_small_patch14_dinov2.lvd142m
  # Path of a local checkpoint of that architecture; null downloads the weights from the hub.
  weights: null
  # Side of the square input in pixels. Crops are padded, not distorted. Encoding time grows with its square.
  image_size: 252
  # own: the model's classifier input; joined: that plus the mean local feature; gem: generalized mean pooling.
  pooling: own
  # keep: unchanged; black: masked black; trim: masked gray and cropped to the subject. Applies to all images.
  background: keep

# How the embedding model is trained on your crops.
training:
  # The layers to train. auto: the head on a CPU; on a GPU also the last blocks, with stabilizing defaults.
  tune: auto
  # Number of final backbone blocks that `tune: blocks` trains. 0 trains only the head and GeM's exponent.
  blocks: 2
  # Time budget of both stages. It is converted to a step count once, so a resumed run gives the same model.
  minutes: 10.0
  # Number of data-parallel processes on each machine when the backbone is tuned. Use one for each GPU.
  processes: 1
  # For several machines: the HOST:PORT at which the others reach the machine that runs the pipeline.
  coordinator: null
  # Number of training machines. Run `vsfg models assist` on each, except the one that runs the pipeline.
  machines: 1
  # Random seed. The same seed, data and step counts give the same model.
  seed: 0
  # Training is skipped with fewer crops. Classification counts only labelled crops, and needs two species.
  min_crops: 40
  # Maximum number of training crops of one species, sampled across its groups.
  max_crops_per_species: 200
  # Maximum number of crops without a species for training and validation, with simclr or pairing by individual.
  max_unlabelled_crops: 20000
  # Number of learning rate warm-up steps, capped at a tenth of a stage.
  warmup_steps: 0
  # Gradients are clipped to this norm. 0 disables clipping.
  gradient_norm: 0.0
  # Decay of the weights' moving average, lowered to span a fifth of a short stage. 0 disables averaging.
  weight_average: 0.0
  # Tune the backbone in bfloat16 if the hardware supports it.
  mixed_precision: true
  # Annotated body parts that the model learns to locate. Left and right are merged, and beak counts as bill.
  parts:
  - bill
  - eye
  - wing
  # Weight of the part localization loss when the backbone is tuned.
  part_loss: 0.3
  # Loss weight of a crop by its pose label. Other poses have weight 1.
  pose_weights:
    flying: 0.8
    back: 0.6
  # Loss weight of a crop by its occlusion label. Other values have weight 1.
  occlusion_weights:
    partial: 0.7
    heavy: 0.3
  # The layers that map the backbone's feature to the embedding.
  head:
    # gated: a learned projection for known species, joined to the whitened feature; linear: only the projection.
    kind: gated
    # Size of the learned projection.
    dimensions: 128
    # Regularization of the whitening. Higher values keep the feature closer to the pretrained one.
    shrinkage: 1.0
    # Weight of a gated head's projection. Higher values favor the right species over the identical item.
    species_weight: 1.2
    # Size of a SimCLR-style hidden layer that replaces whitening in a linear head. 0 disables it.
    hidden: 0
  # Data augmentation of training crops.
  augment:
    # Number of augmented views of each crop when features are cached. 0 disables augmentation in every mode.
    views: 2
    # Fraction of batches with harsh augmentation. The others get a flip, a slight crop and slight lighting changes.
    harsh_share: 0.5
    # Probability that the margin around the subject is cropped off.
    background_crop: 0.0
    # Minimum fraction of the area that a harsh view's random crop keeps.
    smallest_crop: 0.5
    # Maximum change in a harsh view's brightness and contrast.
    light: 0.4
    # Maximum change in a harsh view's gamma.
    gamma: 0.4
    # Probability of sun flare in a harsh view.
    sun_flare: 0.15
    # Probability of fog in a harsh view.
    fog: 0.2
    # Probability of sensor noise in a harsh view.
    noise: 0.3
    # Probability of motion blur in a harsh view.
    motion_blur: 0.2
    # Probability of rain in a harsh view.
    rain: 0.1
    # Probability that patches of a harsh view are covered.
    occlusion: 0.2
    # Probability that a harsh view is converted to grayscale, like an infrared frame.
    grey: 0.2
    # Probability that a harsh view is downscaled, like a distant subject.
    low_resolution: 0.2
    # Maximum change in a harsh view's brightness, contrast and saturation, applied in random order.
    colour_jitter: 0.0
    # Maximum change in a harsh view's hue, as a fraction of the color wheel.
    hue: 0.0
    # Names of directories or batches in which color distinguishes items, so that color augmentation is reduced.
    gentle_folders: []
    # Factor applied to colour_jitter, hue and grey in gentle_folders.
    gentle_share: 0.25
    # Probability that one rectangle, of up to a fifth of a harsh view, is erased.
    erasing: 0.0
    # Probability that a shadow falls across a harsh view.
    shadow: 0.0
    # Probability that a harsh view is out of focus.
    blur: 0.0
    # Probability that a harsh view is JPEG-compressed.
    jpeg: 0.0
    # JPEG quality of that compression.
    jpeg_quality: 75
  # Stage 1: species classification, or SimCLR without labels.
  stage1:
    # Passes over the training set, reduced if necessary to fit the time budget. 0 skips the stage.
    epochs: 20.0
    # AdamW's peak learning rate for the head.
    learning_rate: 0.0002
    # AdamW's peak learning rate for the backbone, where it is tuned.
    backbone_learning_rate: 2e-05
    # classification learns the species. simclr needs no labels: it learns to match two views of one crop.
    loss: classification
    # SimCLR's temperature.
    temperature: 0.1
    # Number of crops in each training step.
    batch_size: 128
  # Stage 2: metric learning on pairs. It is skipped if there are no labels.
  stage2:
    # Passes over the training set, reduced if necessary to fit the time budget. 0 skips the stage.
    epochs: 20.0
    # AdamW's peak learning rate for the head.
    learning_rate: 0.0002
    # AdamW's peak learning rate for the backbone, where it is tuned.
    backbone_learning_rate: 2e-05
    # The metric learning loss: circle or triplet.
    loss: circle
    # The label that defines a positive pair. individual falls back to species until two individuals are labelled.
    pair_by: species
    # Circle loss's margin.
    circle_margin: 0.25
    # Circle loss's scale. Values near 1 give almost no learning.
    circle_scale: 80.0
    # Triplet loss's margin, as a distance between unit vectors.
    triplet_margin: 1.0
    # Number of species in each training batch (P in P x K sampling).
    species_per_batch: 32
    # Number of crops of each species in a training batch (K in P x K sampling).
    crops_per_species: 4
    # Probability that the next species sampled for a batch is one that stage 1 confuses with the previous one.
    confused_share: 0.5
    # Exclude positive pairs whose subspecies, sex, age or season labels differ.
    attribute_pairing: true
  # Optional distillation into a small student model.
  distil:
    # Also distil the trained model into a small student model, which `vsfg models promote` can activate.
    enabled: false
    # The student's timm model.
    encoder: deit_tiny_patch16_224.fb_in1k
    # The student's input size.
    image_size: 224
    # Passes over the training set, reduced if necessary to fit the student's time budget.
    epochs: 40.0
    # Number of crops in each training step.
    batch_size: 32
    # AdamW's peak learning rate for the student's backbone.
    learning_rate: 0.0002
    # The student's time budget.
    minutes: 30.0

# When a newly trained model replaces the serving model.
promotion:
  # Promote a newly trained model if it meets the criteria below. With false, use `vsfg models promote`.
  automatic: true
  # Minimum gain in MAP@R (0 to 1) over the serving model, by species or, where it is measured, by item.
  margin: 0.01
  # Minimum number of validation groups that neither model was trained on.
  min_groups: 20
  # Maximum loss in MAP@R for rare species, and for either of the species and item scores when the other improves.
  rare_tolerance: 0.02

# The Faiss index. New vectors are appended, and it is rebuilt weekly, or sooner if its recall drifts.
index:
  # flat is exact, ivf is faster, ivfpq is smallest. auto uses flat up to exact_up_to vectors, then the fastest.
  kind: auto
  # Maximum number of vectors that auto searches exactly, or that are appended to an IVF index before a rebuild.
  exact_up_to: 20000
  # Number of inverted lists in an IVF index. It is reduced if there are too few vectors; auto uses at most 512.
  lists: 1000
  # Lists searched for each query. With null, each rebuild measures the number needed to reach `recall`.
  probes: null
  # Target fraction of the ten nearest vectors that a search returns.
  recall: 0.99
  # Bytes that ivfpq stores for each vector.
  code_bytes: 32

# What a query returns.
search:
  # Number of candidate species for each crop and query.
  candidates: 5
  # Number of labelled crops shown in support of each candidate.
  examples: 3
  # Maximum number of results from one visit, unless the other visits have no more results.
  per_visit: 2
  # Minimum similarity of a result to the query, even if fewer than k results remain; null sets no minimum.
  min_similarity: null
  # Similarity penalty for each of sex, age and season in which a crop's label contradicts the query's.
  known_margin: 0.04
  # Similarity bonus, used for ranking only, for results of the query's predicted or given species.
  rerank_margin: 0.0
  # Number of nearest crops that known_margin and rerank_margin may reorder.
  rerank_depth: 20
  # How a visit's other frames and a station's history adjust the candidates.
  context:
    # Total weight of the visit's other frames, relative to 1 for the photo itself. 0 disables it.
    visit_weight: 4.0
    # Maximum factor by which the station's history multiplies a species' odds. 1 disables it.
    history_limit: 4.0
    # The history consists of confirmed visits within this many days of the photo's date, in any year.
    history_days: 21
  # Search by description, with SigLIP. It needs the optional extra `text`.
  description:
    # Encode every crop for `vsfg search --text`. The model is an 800 MB download.
    enabled: false
    # The text prompt, in which {} is replaced by the description.
    template: a photo of a {}.

# Redaction and metadata of exports.
export:
  # Species, genera or families. Exports hide every station where one is labelled or predicted.
  sensitive_species: []
  # Stations to hide, in addition to those that the deployments table marks as sensitive.
  sensitive_stations: []
  # A hidden station's latitude and longitude are rounded to a multiple of this. 0.1 is about 11 km.
  sensitive_degrees: 0.1
  # Set to true if your labels are scientific names. Camtrap DP then needs no checklist for scientificName.
  names_are_scientific: false
  # The project's title in a Camtrap DP package.
  title: null
  # The people and organisations that a Camtrap DP package credits.
  contributors: []
  # Camtrap DP's samplingDesign: how the camera sites were chosen. null is exported as opportunistic.
  sampling_design: null
  # Set to true if the cameras are triggered by a timer instead of by motion.
  time_lapse: false
  # The licence of a Camtrap DP package's tables, such as CC0-1.0. It is written when both licences are set.
  data_licence: null
  # The licence of the photos and clips that the package lists, such as CC-BY-4.0.
  media_licence: null

# The inference runtime. A change makes nothing stale.
runtime:
  # auto selects cuda if there is a GPU, openvino on other x86 machines, and torch elsewhere.
  backend: auto
  # Above 500 crops, encode in 8-bit integers if that is faster on this CPU and passes a check on your crops.
  int8: true

# A Dask cluster for detection and embedding. A change makes nothing stale.
cluster:
  # The scheduler's address, such as tls://head:8786; null runs everything on this computer.
  scheduler: null
  # Timeout for connecting to the scheduler, and for a worker to join when there is none.
  wait_seconds: 30.0

# The daemon's schedules, in this computer's local time. Restart `vsfg ui` after a change.
schedule:
  # Time of the nightly scan of every batch's directory.
  nightly_at: 02:00:00
  # Day of the weekly run, which trains, rebuilds the index and identifies old batches again.
  weekly_on: sunday
  # Time of the weekly run.
  weekly_at: 03:00:00
  # Interval at which the inbox is polled while no work is due.
  sensor_seconds: 15
  # Maximum number of batches in one Dagster run. Each run that the daemon starts reloads the models.
  batches_per_run: 50

# What is deleted after a run. Decisions, crops and originals are never deleted.
keeping:
  # Days for which an unused model, cache, checkpoint or report is kept.
  days: 30
  # Number of promotions that can be rolled back, and of newest models that are kept regardless of age.
  models: 5
  # Days for which Dagster keeps a run and its logs.
  run_days: 30
  # Disk budget for reduced copies of frames, which let you review a card after it is wiped. 0 keeps none.
  frame_copies_gb: 5.0

# The queues of the review page.
review:
  # The "last night" queue covers the batches whose files changed within this many hours of the latest change.
  recent_hours: 12.0
  # Maximum number of crops in a grid of look-alikes.
  grid_size: 30
  # Flag a label as likely wrong if the other labelled crops give another species at least this probability.
  doubt_above: 0.8

# Limits of `vsfg serve`. Changes apply without a restart.
service:
  # Maximum file size of an uploaded photo.
  upload_megabytes: 40.0
  # Maximum resolution of an uploaded photo. `limits.megapixels` also applies.
  upload_megapixels: 64.0
  # Maximum number of searches that wait for the model. Further requests get HTTP status 429.
  queue: 32
  # Maximum number of photos in one search job.
  job_photos: 100
  # Maximum total upload size of one search job.
  job_megabytes: 400.0
  # Minutes for which a finished job's results are kept.
  job_minutes: 30.0
  # Serve the frames and crops of photos and clips that show a person.
  show_people: false
  # Days for which the local log of shown, clicked and accepted results is kept. 0 disables the log.
  usage_days: 365

# The terms that pages, messages and reports use. Write them as they appear in the middle of a sentence.
words:
  # The name at the top of every page, such as your station's.
  title: vsfg
  # The enabled pages. The first is the home page.
  pages:
  - review
  - search
  - overview
  # The label fields that the pages show and ask for.
  attributes:
  - subspecies
  - sex
  - age
  - season
  - pose
  - occlusion
  - individual
  # The export buttons of the overview.
  exports:
  - observations
  - csv
  - camtrap-dp
  - megadetector
  - coco
  # The queues of the review page.
  queues:
  - recent
  - earlier
  - lookalikes
  - unknowns
  - conflicts
  - doubts
  - unpinned
  - boxless
  - spelling
  - pairs
  - static
  - empty
  # Show capture times, with their filter and chart.
  times: true
  # Show close-ups of parts when two photos are compared.
  close_ups: true
  # The heading of the search page. With null, it asks which subject this is.
  question: null
  # The name of the review queue of the newest batches.
  recent: last night
  # The term for what a crop shows.
  subject: bird
  # The plural of subject.
  subjects: birds
  # The term for the predicted class. A label sheet may use it, and the field names below, as column headers.
  species: species
  # The plural of species.
  species_plural: species
  # The term for the location of a photo.
  station: station
  # The plural of station.
  stations: stations
  # The term for photos of one subject that were taken together.
  visit: visit
  # The plural of visit.
  visits: visits
  # The term for a user of the pages.
  observer: observer
  # The display name of this label field.
  subspecies: subspecies
  # The display name of this label field.
  sex: sex
  # The display name of this label field.
  age: age
  # The display name of this label field.
  season: season
  # The display name of this label field.
  pose: pose
  # The display name of this label field.
  occlusion: occlusion
  # The display name of this label field.
  individual: individual
  # The placeholder text of the field for searching by description.
  description: small songbird, white belly, black wings
