spring:
  datasource:
    url: ${DATABASE_URL}
  jpa:
    open-in-view: false
    hibernate:
      ddl-auto: update
  kafka:
    bootstrap-servers: ${KAFKA}
    consumer:
      # A new group would otherwise skip what was published before it first ran.
      auto-offset-reset: earliest
