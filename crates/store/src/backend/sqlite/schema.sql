-- Both big tables only grow at their end, and have no index. An id is the revision times 2^24, plus the step within
-- it. Values lie apart so that start-up reads none of them.
CREATE TABLE log (
    id INTEGER PRIMARY KEY,
    key BLOB NOT NULL,
    created INTEGER NOT NULL,
    version INTEGER NOT NULL, -- 0 is a deletion, which has no payload
    lease INTEGER NOT NULL,
    sum INTEGER NOT NULL
) STRICT;
CREATE TABLE payload (id INTEGER PRIMARY KEY, value BLOB NOT NULL, sum INTEGER NOT NULL) STRICT;
CREATE TABLE lease (id INTEGER PRIMARY KEY, ttl INTEGER NOT NULL) STRICT;
CREATE TABLE meta (identity INTEGER NOT NULL, compacted INTEGER NOT NULL) STRICT;
INSERT INTO meta VALUES (random() & 0x7fffffffffffffff | 1, -1);
