-- By consumer: when its calls were last seen to wait for this quota.
ALTER TABLE ns.model_quotas ADD COLUMN waiting jsonb NOT NULL DEFAULT '{}';
