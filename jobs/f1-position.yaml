# A driver's mean place in the next 60 days. Default settings. Expects the tables in data/f1; see docs/benchmarks.md.
workdir: ../out/f1-position
nodes:
  driver: {path: ../data/f1/drivers.parquet, id: driverId, features: [dob, nationality]}
  race: {path: ../data/f1/races.parquet, id: raceId, features: [year, round], timestamp: date}
  constructor: {path: ../data/f1/constructors.parquet, id: constructorId, features: [nationality]}
  circuit: {path: ../data/f1/circuits.parquet, id: circuitId, features: [country, lat, lng, alt]}
edges:
  results:
    <<: &driver_in_race {src: driverId, src_type: driver, dst: raceId, dst_type: race, timestamp: date}
    path: ../data/f1/results.parquet
    features: [grid, position, positionOrder, points, laps, milliseconds, fastestLap, rank, statusId]
  qualifying: {<<: *driver_in_race, path: ../data/f1/qualifying.parquet, features: [position]}
  standings: {<<: *driver_in_race, path: ../data/f1/driver_standings.parquet, features: [points, position, wins]}
  drove:
    <<: *driver_in_race
    path: ../data/f1/results.parquet
    dst: constructorId
    dst_type: constructor
    features: [positionOrder, points, statusId]
  cstandings:
    <<: *driver_in_race
    path: ../data/f1/constructor_standings.parquet
    src: constructorId
    src_type: constructor
    features: [points, position, wins]
  at: {path: ../data/f1/races.parquet, src: raceId, src_type: race, dst: circuitId, dst_type: circuit}
labels:
  position: {path: ../data/f1/labels-position.parquet, id: driverId, type: driver, label: label, timestamp: date, split: split}
