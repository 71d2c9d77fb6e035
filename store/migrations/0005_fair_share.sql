-- The planner's record of what each user has lately held. From this format on, an attempt's state lists its ranks.
CREATE TABLE accounts (
    user_name TEXT PRIMARY KEY,
    state     TEXT NOT NULL
);
