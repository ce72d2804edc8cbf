-- Builds `rates`. Python provides `all_events` and `deployments_with_files`.

-- One row per deployment that adds effort. One without files or events adds none, because its card may be unread.
CREATE TEMP TABLE active_deployments AS
FROM visits.deployments
WHERE camera_days IS NOT NULL
  AND deployment_id IN (FROM deployments_with_files UNION SELECT deployment_id FROM all_events);

-- One row per station and taxon. A visit during an outage is not counted. Where dates are inferred, a visit without a
-- reliable time lies outside the effort and is not counted either. Published as `observations.rates`.
CREATE TEMP TABLE rates AS
WITH station_effort AS (
    SELECT station, round(sum(camera_days), 3) AS camera_days, bool_or(dates_inferred) AS dates_inferred
    FROM active_deployments GROUP BY ALL
), visit_totals AS (
    SELECT d.station, species, count(*) AS visits, count(*) FILTER (confirmed) AS confirmed_visits
    FROM all_events e JOIN active_deployments d USING (deployment_id)
    WHERE CASE WHEN time_flag IN ('no time', 'clock reset') THEN NOT dates_inferred
               ELSE len(list_filter(outages, lambda outage: e.start > outage.start AND e."end" < outage."end")) = 0 END
    GROUP BY ALL
)
SELECT e.*, s.species, coalesce(visits, 0) AS visits, coalesce(confirmed_visits, 0) AS confirmed_visits,
       CASE WHEN camera_days >= 1 THEN round(coalesce(visits, 0) / camera_days, 6) END AS visits_per_day
FROM station_effort e
CROSS JOIN (SELECT DISTINCT species FROM visit_totals) s
LEFT JOIN visit_totals t ON t.station = e.station AND t.species IS NOT DISTINCT FROM s.species;
