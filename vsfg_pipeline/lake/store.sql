-- The durable store. Times are ISO 8601 in UTC, and `value` and `facts` are JSON.

-- Key-value records: batches, deployments, clock corrections, promotions, build requests.
-- Append-only. The newest row of a key is its current value, and a null value removes the key.
CREATE TABLE IF NOT EXISTS records (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT,
    made_at TEXT NOT NULL,
    made_by TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS records_by_key ON records (kind, key, id);

-- Reviewed and imported decisions about a picture or a box in it. Rows are retracted, never deleted.
CREATE TABLE IF NOT EXISTS decisions (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    picture_id TEXT NOT NULL,
    frame_ms INTEGER,
    x REAL, y REAL, w REAL, h REAL,
    value TEXT NOT NULL,
    source TEXT NOT NULL,
    origin TEXT NOT NULL,
    made_at TEXT NOT NULL,
    made_by TEXT NOT NULL,
    retracted_at TEXT,
    retracted_by TEXT
);
CREATE INDEX IF NOT EXISTS decisions_by_picture ON decisions (kind, picture_id, retracted_at);
CREATE INDEX IF NOT EXISTS decisions_undone ON decisions (source) WHERE retracted_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS decisions_by_retraction ON decisions (retracted_at) WHERE retracted_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS labels_by_name ON decisions (
    coalesce(json_extract(value, '$.species'), ''), coalesce(json_extract(value, '$.scientific_name'), '')
) WHERE +kind = 'label' AND +retracted_at IS NULL;
CREATE INDEX IF NOT EXISTS boxes_by_category ON decisions (json_extract(value, '$.category'))
WHERE +kind = 'box' AND +retracted_at IS NULL AND json_extract(value, '$.category') != 'animal';

-- Every picture that a batch has contained. After a card is wiped, this is the only record of its files.
CREATE TABLE IF NOT EXISTS files (
    batch TEXT NOT NULL,
    file TEXT NOT NULL,
    picture_id TEXT NOT NULL,
    size INTEGER NOT NULL,
    mtime_ns INTEGER NOT NULL,
    present INTEGER NOT NULL,
    facts TEXT NOT NULL,
    PRIMARY KEY (batch, file, picture_id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS files_by_picture ON files (picture_id);

-- The split assigned to each picture, stored so that later batches do not change it.
CREATE TABLE IF NOT EXISTS split_assignments (
    picture_id TEXT PRIMARY KEY,
    split TEXT NOT NULL,
    made_at TEXT NOT NULL
) WITHOUT ROWID;
