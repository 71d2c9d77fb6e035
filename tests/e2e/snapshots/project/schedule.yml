name: weekly
display_name: Every week
trigger:
  type: recurrence
  frequency: week
  interval: 1
  schedule: {hours: [4], minutes: [30], week_days: [monday, friday]}
  start_time: "2200-01-01T00:00:00"
  time_zone: UTC
create_job: ./plain.yml
